"""The model that a task names: on the hub, in a folder, or made by another step."""
