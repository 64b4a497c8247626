"""What differs between the supported versions of each library, and the private names of it that we use.

One module for each library. Each imports its library only inside the functions that need it.
"""
