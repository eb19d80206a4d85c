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
  seed: [1] # Two hours each.
  test: {as-trained: null, hidden: hidden, swapped: swapped, "off": "off"}
exclude:
  - {row: baseline, test: [hidden, swapped, "off"]}

steps:
  corpus:
    task: mt.corpus
    params: {source: ted, pair: pt-en, path: $ted, max_pairs: $max_pairs}
  plain:
    task: mt.train
    params: {corpus: $corpus, epochs: $pretraining, seed: $seed, schedule: {warmup: 4000}, best_by: loss}
    resources: {cpus: 1}
  train:
    task: mt.train
    params: {continue_from: $plain, memory: $row, epochs: $epochs}
    resources: {cpus: 1}
  evaluate:
    task: mt.evaluate
    # As in the paper: the last weights, on the pairs of at most 40 tokens.
    params: {model: $train, checkpoint: last, max_length: 40, ablation: $test, metrics: $metrics}
  report:
    task: mt.report
    gather: all
    params:
      evaluations: $evaluate
      over: seed
      baseline: {row: baseline, test: as-trained}
      title: Working memory on TED Portuguese-English
      note: >-
        Published figures are Sagirova and Burtsev's means of three runs of 20 epochs. Judge memory against the baseline
        here, not against the published one.
      published:
        - {where: {row: baseline}, value: {bleu_subword: 27.46, meteor: 51.35}}
        - {where: {row: pretrained-0.9, test: as-trained}, value: {bleu_subword: 29.87, meteor: 60.11}}
