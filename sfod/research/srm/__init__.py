"""SRM: gate each residual branch by its style."""
