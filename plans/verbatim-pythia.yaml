# yaml-language-server: $schema=plan.schema.json
# When in training does verbatim memory appear? Pythia's sizes and checkpoints, by the measure of arXiv 2411.07075.
# Every cell downloads a checkpoint. To start small: --where size=70m
name: verbatim-pythia

matrix:
  # Not 2.8b, whose revisions for these steps hold its final weights (github.com/EleutherAI/pythia/issues/205).
  size: [14m, 31m, 70m, 160m, 410m, 1b, 1.4b]
  step: [0, 1, 4, 32, 128, 256, 512, 1000, 2000, 3000, 4000, 8000, 10000, 30000, 50000, 100000, 143000]

steps:
  stimuli:
    task: vignettes.build
    params: {set_sizes: 3}
  recall:
    task: vignettes.score
    params: {model: "EleutherAI/pythia-${size}", revision: "step${step}", vignettes: $stimuli}
  report:
    task: vignettes.report
    gather: all
    params:
      title: Verbatim memory over Pythia's training
      scores: $recall
      measure: repeat_loss_change
      figures:
        - {x: step, color: size, where: {condition: repeat}}
        - {x: step, panel: size, title: All conditions by training step}
        - {x: size, where: {step: 143000}}
