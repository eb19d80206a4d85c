# yaml-language-server: $schema=../plans/plan.schema.json
# Are concrete nouns recalled better than abstract ones? It needs the ratings of Brysbaert, Warriner and Kuperman (2014),
# from the supplement of doi.org/10.3758/s13428-013-0403-5:
#   orchestrator run examples/concreteness.yaml --set ratings=concreteness.txt
vars:
  ratings: concreteness.txt
matrix:
  model: {GPT-2: openai-community/gpt2, DistilGPT-2: distilbert/distilgpt2, Pythia-70M: EleutherAI/pythia-70m}
steps:
  stimuli:
    task: vignettes.build
    params:
      nouns:
        concrete: {path: $ratings, where: {conc.m: {min: 4.5}}}
        abstract: {path: $ratings, where: {conc.m: {max: 2.5}}}
      set_sizes: 5
      sets: 60
      rotations: 1
      conditions: repeat
  recall:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli}
  report:
    task: vignettes.report
    gather: all
    params:
      scores: $recall
      title: Recall of concrete and abstract nouns
      contrasts:
        - {of: nouns, levels: [concrete, abstract]}
      figures:
        - {table: contrasts, x: model, width: 3.3, y_label: Concrete − abstract (points), format: [pdf, svg, png]}
        - {x: model, color: nouns, width: 3.3, y_range: [0, 10]}
