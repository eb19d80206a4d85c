# yaml-language-server: $schema=../plans/plan.schema.json
include: [probe.py]
steps:
  mentions:
    task: my.names
    params: {model: openai-community/gpt2, names: names.csv}
  report:
    task: report
    params:
      results: $mentions
      title: Recall of names
      clusters: name
      contrasts:
        - {of: mention, levels: [second, first]}
      figures:
        - {kind: heatmap, x: pauses, y: origin, panel: mention}
        - {kind: bar, x: origin, color: mention, where: {pauses: 4}, width: 3.3}
