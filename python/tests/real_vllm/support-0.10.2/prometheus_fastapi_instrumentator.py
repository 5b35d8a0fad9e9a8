"""Stands in for the HTTP metrics that vLLM imports. The engine's own metrics work without them."""


class Instrumentator:
    def __init__(self, **_):
        pass

    def add(self):
        return self

    def instrument(self, _app):
        return self

    def expose(self, _app, **_):
        return self
