"""Checkpoints: saving and restoring a training run. Read ``api.py`` first, then ``contents.py``.

Everything passes through ``Contents``, which holds a checkpoint's state dicts whatever the file format.

- A save: ``api.save`` collects the live objects' state (``adapters/run.py``). ``store.prepare`` checks that the format
  can hold it, and returns a function that writes it through ``formats/`` and renames it into place (``files.py``).
- A load: ``api.load`` calls ``store.read``, which verifies the checksums and returns this rank's ``Contents``.
  ``adapters/transaction.py`` checks them against the live objects, and only then copies them in.

``distributed/`` keeps the ranks in agreement during both, and ``late_ranks.py`` completes a file for those that came
late. ``health.py`` judges the values to be saved. ``manager.py`` builds rotation and resuming on top, with
``catalog.py`` for its folder, and ``conversion.py`` goes from one format to another without live objects.
"""
