// Package testfail lets a test show that a test helper fails.
package testfail

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Of returns what test reports through Errorf and Fatalf, or "" if it passes.
func Of(t testing.TB, test func(testing.TB)) string {
	r := &recorder{TB: t}
	var running sync.WaitGroup
	running.Go(func() { test(r) }) // Fatalf ends its goroutine
	running.Wait()
	t.Logf("%s", &r.text)
	return r.text.String()
}

// Print prints what [Of] returns, for an example, which has no test of its own.
func Print(test func(testing.TB)) {
	t := &example{}
	fmt.Print(Of(t, test))
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
}

type example struct {
	testing.TB
	cleanups []func()
}

func (*example) Helper()                  {}
func (*example) Logf(string, ...any)      {}
func (*example) Context() context.Context { return context.Background() }
func (e *example) Cleanup(f func())       { e.cleanups = append(e.cleanups, f) }

type recorder struct {
	testing.TB
	text strings.Builder
}

func (r *recorder) Errorf(format string, args ...any) { fmt.Fprintf(&r.text, format+"\n", args...) }

func (r *recorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}
