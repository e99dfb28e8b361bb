"""The algorithms that come with tff-ad. Each one that a file here declares is found under its function's name.

`--help` imports these files, so they reach TensorFlow only inside their builders.
"""
