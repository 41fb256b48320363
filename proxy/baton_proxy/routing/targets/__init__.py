"""Plans each request, and sizes the fleet, to meet the TTFT and ITL targets."""
