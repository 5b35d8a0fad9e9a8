"""What a connector needs whatever its engine: a pool of slots in the arena, the copies to and from it,
and the worker that carries out a scheduler's commands. Nothing here imports an engine.
"""
