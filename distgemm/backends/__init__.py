"""Memory, copies and arithmetic of one device. Built in the worker and never pickled."""
