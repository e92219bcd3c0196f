"""Plain data and its text forms.

Commands import the text forms at start-up, so those modules use no third-party package.
"""
