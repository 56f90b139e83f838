"""Read the folders of Hugging Face's ``save_pretrained`` and ``Trainer``, without importing transformers.

``layout.py`` finds the files of such a folder, and ``reader.py`` joins them into one ``Contents``.
"""
