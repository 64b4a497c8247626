"""What differs between the supported versions of each library, and the private names of it that we use.

One module for each library. None imports its library before it is asked something that needs it.
"""
