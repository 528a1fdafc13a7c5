"""Random chains of resumes and changes, and an account of what they must deliver.

`data` writes sources, `plans` draws a chain, `jobs` runs loaders through their public interface, and `ledgers` judges
what they gave. A word is a number that occurs once in all of a chain's data, so any loss or repeat shows.
"""
