"""The daemon's settings and command line, and checks of the machine that it runs on."""
