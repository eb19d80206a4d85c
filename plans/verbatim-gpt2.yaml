# yaml-language-server: $schema=plan.schema.json
# Every GPT-2 experiment and control of Armeni, Honey and Linzen (2022).
# For the paper's own nouns: --set arbitrary=paper-arbitrary --set semantic=paper-semantic (or paths to its files).
name: verbatim-gpt2

vars:
  model: openai-community/gpt2
  arbitrary: arbitrary
  semantic: semantic
  centre: {set_size: 10, length: 26, filler: intact, frame: plain}

matrix:
  draw: [0, 1, 2, 3, 4] # Of the shuffles. One shuffle's figure can differ from another's by 20 points.

steps:
  stimuli:
    task: vignettes.build
    params:
      nouns: {arbitrary: $arbitrary, semantic: $semantic}
      designs:
        - {set_sizes: [3, 5, 7, 10]}
        - {lengths: [26, 47, 99, 194, 435]}
        - {lengths: [435], fillers: [intact, scrambled, incongruent]}
        - {frames: [plain, name, comma, shuffled-preface, shuffled-prompt]}
  recall:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli}
  random:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli, where: $centre, ablation: random-weights}
  shuffled:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli, where: $centre, ablation: {kind: shuffle-qk, seed: $draw}}
  shuffled_in_heads:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli, where: $centre, ablation: {kind: shuffle-qk-within-heads, seed: $draw}}
  report:
    task: vignettes.report
    gather: all
    params:
      scores: {trained: $recall, random: $random, shuffled-qk: $shuffled, shuffled-in-heads: $shuffled_in_heads}
      over: [draw]
      title: Verbatim short-term memory in GPT-2
      note: >-
        Published figures are for GPT-2 small, from Armeni, Honey and Linzen (CoNLL 2022). Only 2 / 58 / 96 is in
        the paper's text; the others were read by eye from the authors' plots (±2). The frames and fillers here are
        not the paper's, and the nouns are the paper's only if the plan was told so.
      figures:
        - {x: position, panel: nouns, where: {label: trained, set_size: 10, length: 26, filler: intact, frame: plain}}
        - {x: set_size, panel: nouns, where: {label: trained}}
        - {x: length, panel: nouns}
        - {x: filler, panel: nouns}
        - {x: frame, panel: nouns}
        - {x: label, panel: nouns, title: The controls}
      published:
        - where: &a {label: trained, nouns: arbitrary, set_size: 10, length: 26, filler: intact, frame: plain}
          value: {repeat: 2, permute: 58, novel: 96}
        - {where: &s {<<: *a, nouns: semantic}, value: {repeat: 3, permute: 73, novel: 100}}
        - {where: {<<: *a, set_size: 7}, value: {repeat: 3, permute: 48, novel: 95}}
        - {where: {<<: *s, set_size: 7}, value: {repeat: 4, permute: 60, novel: 99}}
        - {where: {<<: *a, set_size: 5}, value: {repeat: 3, permute: 39, novel: 96}}
        - {where: {<<: *s, set_size: 5}, value: {repeat: 5, permute: 48, novel: 98}}
        - {where: {<<: *a, set_size: 3}, value: {repeat: 4, permute: 27, novel: 96}}
        - {where: {<<: *s, set_size: 3}, value: {repeat: 5, permute: 33, novel: 102}}
        - {where: {<<: *a, length: 435}, value: {repeat: 2, permute: 62, novel: 100}}
        - {where: {<<: *s, length: 435}, value: {repeat: 4, permute: 76, novel: 103}}
        - {where: {<<: *a, length: 435, filler: scrambled}, value: {repeat: 2, permute: 70, novel: 101}}
        - {where: {<<: *s, length: 435, filler: scrambled}, value: {repeat: 5, permute: 80, novel: 108}}
        - {where: {<<: *a, length: 435, filler: incongruent}, value: {repeat: 3, permute: 63, novel: 98}}
        - {where: {<<: *s, length: 435, filler: incongruent}, value: {repeat: 7, permute: 75, novel: 104}}
        - {where: {<<: *a, label: random}, value: {repeat: 100, permute: 100, novel: 100}}
        - {where: {<<: *s, label: random}, value: {repeat: 100, permute: 100, novel: 99}}
        - {where: {<<: *a, label: shuffled-qk}, value: {repeat: 97, permute: 97, novel: 101}}
        - {where: {<<: *s, label: shuffled-qk}, value: {repeat: 90, permute: 90, novel: 109}}
        - {where: {<<: *a, label: shuffled-in-heads}, value: {repeat: 96, permute: 96, novel: 100}}
        - {where: {<<: *s, label: shuffled-in-heads}, value: {repeat: 96, permute: 96, novel: 109}}
