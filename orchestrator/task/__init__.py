"""What a task is: parameters, inputs, a context to work in, and the key that identifies its result."""
