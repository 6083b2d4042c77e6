"""What every rule shares: the driver, the non-finite guard, options, and tree arithmetic."""
