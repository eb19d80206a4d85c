# yaml-language-server: $schema=plan.schema.json
# Do models recall your nouns? Write 30 or more into nouns.txt, one on each line; or name another file or a table.
name: own-nouns

vars:
  nouns: nouns.txt

matrix:
  model: # Or: --set 'model={Pythia-70M: EleutherAI/pythia-70m}'
    GPT-2: openai-community/gpt2
    DistilGPT-2: distilbert/distilgpt2

steps:
  stimuli:
    task: vignettes.build
    # Intervals need six sets of nouns, so 30 nouns at this size.
    params: {nouns: $nouns, set_sizes: 5}
  recall:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli}
  report:
    task: vignettes.report
    gather: all
    params:
      scores: $recall
      contrasts:
        - {of: condition, levels: [permute, repeat]}
