"""Each public coroutine here handles the one of `protocols.messages.requests` that its `request` is annotated with.

It returns the answer, or refuses by raising JobmeshError. Any other exception stops the controller, so a handler checks
whatever the request's annotations cannot say. A function that is given a `Database` or `Definitions` runs on the
database's thread, and what it has read is then brought up to date from the core.
"""
