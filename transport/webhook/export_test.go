package webhook

// RetryAfter is exposed to its fuzz target.
var RetryAfter = retryAfter
