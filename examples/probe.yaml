# yaml-language-server: $schema=../plans/plan.schema.json
include: [probe.py]
steps:
  mentions:
    task: my.names
    params: {model: openai-community/gpt2, names: names.csv}
