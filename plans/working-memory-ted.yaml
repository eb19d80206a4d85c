# yaml-language-server: $schema=plan.schema.json
# Every row of Sagirova and Burtsev's Tables 1 and 2, for three languages and three seeds, and controls that the
# paper lacks. It needs GPUs and WordNet (`orchestrator fetch` gets it); working-memory-cpu is its twin for a laptop.
name: working-memory-ted

vars:
  ted: null # The TED archive, or an unpacked folder; null downloads it.
  max_pairs: null
  pretraining: 5
  epochs: 20
  evaluated: [10, 20]
  metrics: [bleu, chrf, bleu_subword, meteor]

matrix:
  pair: [pt-en, ru-en, tr-en]
  seed: [1, 2, 3]
  epoch: $evaluated
  row:
    baseline: {plain: $pretraining, encoder: 0, memory: null}
    leading-different: {plain: 0, encoder: 0, memory: {layout: leading, content: different}}
    different: {plain: 0, encoder: 0, memory: {content: different}}
    nucleus-0.75: {plain: 0, encoder: 0, memory: {top_p: 0.75}}
    nucleus-0.9: {plain: 0, encoder: 0, memory: {top_p: 0.9}}
    pretrained-0.75: {plain: $pretraining, encoder: 0, memory: {top_p: 0.75}}
    pretrained-0.9: {plain: $pretraining, encoder: 0, memory: {top_p: 0.9}}
    pretrained-0.9-encoder: {plain: $pretraining, encoder: 10, memory: {top_p: 0.9}}
    baseline-encoder: {plain: $pretraining, encoder: 10, memory: null}
    control-constant: {plain: $pretraining, encoder: 0, memory: {content: constant}}
    control-random: {plain: $pretraining, encoder: 0, memory: {content: random}}
    control-scheduled: {plain: $pretraining, encoder: 0, memory: {top_p: 0.9, schedule: {after: 1, every: 1}}}
  test: {as-trained: null, hidden: hidden, swapped: swapped, "off": "off"}
exclude:
  # The test-time controls are for pretrained-0.9 and control-scheduled.
  - test: [hidden, swapped, "off"]
    row: [baseline, leading-different, different, nucleus-0.75, nucleus-0.9, pretrained-0.75, pretrained-0.9-encoder,
          baseline-encoder, control-constant, control-random]

steps:
  corpus:
    task: mt.corpus
    params: {source: ted, pair: $pair, path: $ted, max_pairs: $max_pairs}
  plain:
    task: mt.train
    params:
      corpus: $corpus
      model: {encoder_memory: $row.encoder}
      epochs: $row.plain
      seed: $seed
      schedule: {warmup: 4000}
      best_by: loss
  train:
    task: mt.train
    params: {continue_from: $plain, memory: $row.memory, epochs: $epochs, keep: {epochs: $evaluated}}
  evaluate:
    task: mt.evaluate
    # As in the paper, on the pairs of at most 40 tokens.
    params: {model: $train, checkpoint: {epoch: $epoch}, max_length: 40, ablation: $test, metrics: $metrics}
  report:
    task: mt.report
    gather: all
    params:
      evaluations: $evaluate
      over: [seed]
      baseline: {row: baseline, test: as-trained}
      columns: [pair, epoch]
      title: Working memory on TED
      note: >-
        Published figures are from Sagirova and Burtsev, "Extending Transformer Decoder with Working Memory for
        Sequence to Sequence Tasks", whose BLEU is over subword ids. Here one scorer gives METEOR for every row.
        Judge memory against the baseline here, not against the published one.
      published:
        - {where: {row: baseline, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 27.02, meteor: 49.17}}
        - {where: {row: baseline, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 27.46, meteor: 51.35}}
        - {where: {row: baseline, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.86, meteor: 39.88}}
        - {where: {row: baseline, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.16, meteor: 40.93}}
        - {where: {row: baseline, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 15.97, meteor: 41.64}}
        - {where: {row: baseline, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 19.34, meteor: 43.95}}
        - {where: {row: leading-different, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 26.89, meteor: 49.36}}
        - {where: {row: leading-different, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 28.89, meteor: 51.19}}
        - {where: {row: leading-different, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.62, meteor: 39.61}}
        - {where: {row: leading-different, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 20.88, meteor: 40.96}}
        - {where: {row: leading-different, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.14, meteor: 40.60}}
        - {where: {row: leading-different, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.84, meteor: 43.63}}
        - {where: {row: different, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 26.16, meteor: 56.84}}
        - {where: {row: different, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 28.18, meteor: 60.03}}
        - {where: {row: different, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.45, meteor: 46.82}}
        - {where: {row: different, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 20.77, meteor: 48.23}}
        - {where: {row: different, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.09, meteor: 47.34}}
        - {where: {row: different, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.54, meteor: 50.74}}
        - {where: {row: nucleus-0.75, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 24.71, meteor: 56.52}}
        - {where: {row: nucleus-0.75, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 28.71, meteor: 60.13}}
        - {where: {row: nucleus-0.75, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.29, meteor: 46.64}}
        - {where: {row: nucleus-0.75, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 20.80, meteor: 48.14}}
        - {where: {row: nucleus-0.75, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.44, meteor: 47.92}}
        - {where: {row: nucleus-0.75, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.97, meteor: 50.75}}
        - {where: {row: nucleus-0.9, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 26.64, meteor: 57.39}}
        - {where: {row: nucleus-0.9, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 28.08, meteor: 59.74}}
        - {where: {row: nucleus-0.9, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.47, meteor: 46.70}}
        - {where: {row: nucleus-0.9, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.11, meteor: 48.35}}
        - {where: {row: nucleus-0.9, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 18.90, meteor: 47.96}}
        - {where: {row: nucleus-0.9, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.87, meteor: 50.80}}
        - {where: {row: pretrained-0.75, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 25.56, meteor: 57.25}}
        - {where: {row: pretrained-0.75, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 28.89, meteor: 59.81}}
        - {where: {row: pretrained-0.75, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.72, meteor: 46.85}}
        - {where: {row: pretrained-0.75, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.02, meteor: 47.94}}
        - {where: {row: pretrained-0.75, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.73, meteor: 48.30}}
        - {where: {row: pretrained-0.75, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 22.19, meteor: 51.14}}
        - {where: {row: pretrained-0.9, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 26.55, meteor: 57.10}}
        - {where: {row: pretrained-0.9, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 29.87, meteor: 60.11}}
        - {where: {row: pretrained-0.9, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.59, meteor: 47.02}}
        - {where: {row: pretrained-0.9, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.25, meteor: 48.45}}
        - {where: {row: pretrained-0.9, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.80, meteor: 42.70}}
        - {where: {row: pretrained-0.9, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.86, meteor: 48.94}}
        - {where: {row: pretrained-0.9-encoder, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 24.57, meteor: 55.55}}
        - {where: {row: pretrained-0.9-encoder, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 27.72, meteor: 59.02}}
        - {where: {row: pretrained-0.9-encoder, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.53, meteor: 46.75}}
        - {where: {row: pretrained-0.9-encoder, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.08, meteor: 48.25}}
        - {where: {row: pretrained-0.9-encoder, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.89, meteor: 49.04}}
        - {where: {row: pretrained-0.9-encoder, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 22.32, meteor: 51.07}}
        - {where: {row: baseline-encoder, pair: pt-en, epoch: 10, test: as-trained}, value: {bleu_subword: 24.56, meteor: 49.04}}
        - {where: {row: baseline-encoder, pair: pt-en, epoch: 20, test: as-trained}, value: {bleu_subword: 27.05, meteor: 51.49}}
        - {where: {row: baseline-encoder, pair: ru-en, epoch: 10, test: as-trained}, value: {bleu_subword: 19.52, meteor: 39.49}}
        - {where: {row: baseline-encoder, pair: ru-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.00, meteor: 40.99}}
        - {where: {row: baseline-encoder, pair: tr-en, epoch: 10, test: as-trained}, value: {bleu_subword: 20.10, meteor: 41.86}}
        - {where: {row: baseline-encoder, pair: tr-en, epoch: 20, test: as-trained}, value: {bleu_subword: 21.95, meteor: 43.81}}
