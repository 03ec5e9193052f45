// Package faults is the fault run: tests that drive tickets through the real
// programs while they break them, and then have package check judge the result.
// docs/faults.md describes it.
package faults
