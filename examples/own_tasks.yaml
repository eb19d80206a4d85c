# yaml-language-server: $schema=../plans/plan.schema.json
include: [own_tasks.py]
steps:
  words:
    task: my.count
    params: {text: own_tasks.py, shortest: 3}
  pieces:
    task: my.pieces
    params: {words: $words, model: openai-community/gpt2}
  fit:
    task: my.fit
    params: {pieces: $pieces}
