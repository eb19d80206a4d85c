# yaml-language-server: $schema=plan.schema.json
# Which attention heads recall a list, and how many must go before recall does. Half an hour on two cores.
name: verbatim-heads

vars:
  # Heads are chosen on some sets of nouns, and tested on the others.
  choosing: {noun_set: "$range(0, 11)"}
  testing: {noun_set: "$range(11, 23)"}

matrix:
  model:
    GPT-2: openai-community/gpt2
    Pythia-160M: EleutherAI/pythia-160m
  score: [induction, retrieval]
  heads: [0, 5, 10, 20, 30, 40]
  draw: [1, 2, 3]
  pair: # Those that the authors' code names as GPT-2's most damaging.
    matching: [[0, 10], [1, 11]]
    post-matching: [[10, 11], [10, 0]]
    recent: [[3, 2], [2, 3]]

steps:
  stimuli:
    task: vignettes.build
    params: {rotations: 2, conditions: repeat}
  scores:
    task: heads.score
    params: {model: $model, vignettes: $stimuli, where: $choosing}
  sweep:
    task: heads.ablate
    params: {model: $model, vignettes: $stimuli, where: $choosing}

  top:
    task: vignettes.score
    params:
      <<: &test {model: $model, vignettes: $stimuli, where: $testing}
      ablation: {kind: top-heads, scores: $scores, by: $score, count: $heads}
  control:
    task: vignettes.score
    params:
      <<: *test
      ablation: {kind: random-heads, scores: $scores, by: $score, count: $heads, seed: $draw}
  report:
    task: vignettes.report
    gather: all
    params:
      scores: {top: $top, random: $control}
      over: draw
      title: Recall without the heads that attend most
      figures:
        - {x: heads, color: label, panel: [model, score], x_label: Heads removed, names: {label: heads}}

  worst:
    task: vignettes.score
    params:
      <<: *test
      ablation: {kind: top-heads, scores: $sweep, by: change, count: $heads}
  worst_control:
    task: vignettes.score
    params:
      <<: *test
      ablation: {kind: random-heads, scores: $sweep, by: change, count: $heads, seed: $draw}
  worst_report:
    task: vignettes.report
    gather: all
    params:
      scores: {top: $worst, random: $worst_control}
      over: draw
      title: Recall without the heads that matter most alone
      figures:
        - {x: heads, color: label, panel: model, x_label: Heads removed, names: {label: heads}}

  intact:
    task: vignettes.score
    params: {<<: *test, model: openai-community/gpt2}
  pairs:
    task: vignettes.score
    params: {<<: *test, model: openai-community/gpt2, ablation: {kind: silence, heads: $pair}}
  pairs_report:
    task: vignettes.report
    gather: all
    params:
      scores: {intact: $intact, zeroed: $pairs}
      title: GPT-2 without the authors' pairs of heads
      contrasts:
        - {of: label, levels: [zeroed, intact]}
      figures:
        - {x: pair}
