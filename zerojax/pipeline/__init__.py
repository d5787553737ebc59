"""Pipeline schedules as plain tables, and the one executor that runs them."""
