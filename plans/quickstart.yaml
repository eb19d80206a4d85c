# A small study that runs in a few minutes on two cores.
name: quickstart

vars:
  model: openai-community/gpt2

steps:
  stimuli:
    task: vignettes.build
    params: {set_sizes: [3, 10], rotations: 2}
  recall:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli}
  report:
    task: vignettes.report
    params: {scores: $recall}
