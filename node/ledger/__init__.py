"""The node's database: studies, jobs, results, notices and deliveries. It is also the only queue."""
