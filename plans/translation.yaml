# yaml-language-server: $schema=plan.schema.json
# A translator for a small corpus: TED Portuguese-English, or your own pairs.
name: translation

vars:
  ted: null # The TED archive, or an unpacked folder; null downloads it.
  epochs: 24
  split: valid # Change it to test once, when all else is settled.

steps:
  corpus:
    task: mt.corpus
    params:
      # For your own files, replace these three by `train: pairs.tsv`, `valid: 0.05` and `test: 0.05`.
      source: ted
      pair: pt-en
      path: $ted
      shared_vocabulary: true
      max_length: 128
  translator:
    task: mt.train
    params:
      corpus: $corpus
      model: {heads: 4, dropout: 0.15, pre_norm: true, tied: all} # For a few thousand pairs, tied: false.
      epochs: $epochs
      batch_tokens: 1200
      learning_rate: 2.5e-3
      schedule: cosine
      clip: 1
      optimizer: adamw
      weight_decay: 0.05
      weight_decay_on: matrices
      label_smoothing: 0.1
      bpe_dropout: 0.05
  translations:
    task: mt.evaluate
    params: {model: $translator, split: $split, beam: 5, metrics: [bleu, chrf]}
  report:
    task: mt.report
    params: {evaluations: $translations, title: Translation}
