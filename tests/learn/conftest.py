# Importing these files registers what they define, which only test_extending.py wants.
collect_ignore = ["extensions"]
