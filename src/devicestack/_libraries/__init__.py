"""Other libraries. Each has one file here, named as its package is, which imports that package.

The file gives `KIND`, the `Kind` of its arrays. If it also gives `follower(factories)`, `steer`
takes its name. It is loaded only once the program has imported the library, or has named it.
"""

import pkgutil

NAMES = tuple(each.name for each in pkgutil.iter_modules(__path__) if each.name != "steer")
