"""The engines that our commands run, and checks of an installation."""
