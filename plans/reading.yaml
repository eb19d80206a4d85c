# yaml-language-server: $schema=plan.schema.json
# Word-by-word surprisal of your texts under several models. Write one text on each line, or name a table.
name: reading

vars:
  texts: texts.txt
  critical: null # A table's column with the critical word's position, from 0.

matrix:
  model: # Or: --set 'model={Pythia-70M: EleutherAI/pythia-70m}'
    GPT-2: openai-community/gpt2
    DistilGPT-2: distilbert/distilgpt2
    Pythia-160M: EleutherAI/pythia-160m

steps:
  # For a spreadsheet: orchestrator results reading.yaml surprisal --output words.csv
  surprisal:
    task: surprisal.score
    params: {model: $model, texts: $texts, critical: $critical}
  report:
    task: report
    gather: all
    params: {results: $surprisal, values: [surprisal, corrected_surprisal], title: Surprisal of a word}
