"""The rules, a module to a topic. A module's first line is its title on the rules page."""
