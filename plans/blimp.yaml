# yaml-language-server: $schema=plan.schema.json
# The 67,000 minimal pairs of BLiMP (Warstadt et al. 2020, CC BY 4.0), for causal and masked models.
name: blimp

vars:
  pairs: null # A folder with BLiMP's files or your own, in place of the download.
  max_pairs: 100 # Of each paradigm's 1,000.

matrix:
  model:
    GPT-2: openai-community/gpt2
    BERT: google-bert/bert-base-cased

steps:
  accuracy:
    task: surprisal.pairs
    params: {model: $model, source: blimp, pairs: $pairs, max_pairs: $max_pairs}
  report:
    task: report
    gather: all
    params:
      results: $accuracy
      table: pairs
      values: right
      title: Minimal pairs
      figures:
        - {x: phenomenon, color: model, y_label: Share of pairs that are right, width: 8, height: 4}
