# yaml-language-server: $schema=plan.schema.json
# The twin of working-memory-ted for two CPU cores: Portuguese, one seed, the baseline and the paper's best row.
name: working-memory-cpu

vars:
  ted: null # The TED archive, or an unpacked folder; null downloads it.
  max_pairs: null
  pretraining: 5
  epochs: 20
  metrics: [bleu, chrf, bleu_subword] # Add meteor where WordNet is installed.

matrix:
  row:
    baseline: null
    pretrained-0.9: {size: 10, top_p: 0.9}
  test: {as-trained: null, hidden: hidden, swapped: swapped, "off": "off"}
exclude:
  - {row: baseline, test: [hidden, swapped, "off"]}

steps:
  corpus:
    task: mt.corpus
    params: {source: ted, pair: pt-en, path: $ted, max_pairs: $max_pairs}
  plain:
    task: mt.train
    params: {corpus: $corpus, epochs: $pretraining, seed: 1}
  train:
    task: mt.train
    params: {continue_from: $plain, memory: $row, epochs: $epochs}
    resources: {cpus: 1}
  evaluate:
    task: mt.evaluate
    params: {model: $train, ablation: $test, metrics: $metrics}
  report:
    task: mt.report
    gather: all
    params:
      evaluations: $evaluate
      baseline: {row: baseline, test: as-trained}
      title: Working memory on TED Portuguese-English
      note: >-
        After 20 epochs, Sagirova and Burtsev give 27.46 for the baseline and 29.87 with memory, in BLEU over subwords.
        Judge memory against the baseline here, not against the published one.
