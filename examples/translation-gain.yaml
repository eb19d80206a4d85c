# yaml-language-server: $schema=../plans/plan.schema.json
# The plan `translation` against the paper's recipe. Its trainings are those of that plan and of working-memory-cpu.
vars:
  ted: null
  split: valid

matrix:
  beam: [1, 5]

steps:
  corpus:
    task: mt.corpus
    params: {source: ted, pair: pt-en, path: $ted, shared_vocabulary: true, max_length: 128}
  translator:
    task: mt.train
    params:
      corpus: $corpus
      model: {heads: 4, dropout: 0.15, pre_norm: true, tied: all}
      epochs: 24
      batch_tokens: 1200
      learning_rate: 2.5e-3
      schedule: cosine
      clip: 1
      optimizer: adamw
      weight_decay: 0.05
      weight_decay_on: matrices
      label_smoothing: 0.1
      bpe_dropout: 0.05
  paper_corpus:
    task: mt.corpus
    params: {source: ted, pair: pt-en, path: $ted}
  paper_start:
    task: mt.train
    params: {corpus: $paper_corpus, epochs: 5, seed: 2, schedule: {warmup: 4000}, best_by: loss}
  paper:
    task: mt.train
    params: {continue_from: $paper_start, epochs: 20}

  ours:
    task: mt.evaluate
    params: {model: $translator, split: $split, beam: $beam, metrics: [bleu, chrf]}
  theirs:
    task: mt.evaluate
    params: {model: $paper, checkpoint: last, split: $split, beam: $beam, metrics: [bleu, chrf]}
  report:
    task: mt.report
    gather: all
    params:
      evaluations: {translation: $ours, paper: $theirs}
      baseline: {label: paper, beam: 1}
      title: The plan translation against the paper's recipe
  papers_measure: # On its validation pairs of at most 40 tokens, and over its subwords.
    task: mt.evaluate
    params: {model: $translator, corpus: $paper_corpus, subwords: corpus, max_length: 40, beam: $beam}
