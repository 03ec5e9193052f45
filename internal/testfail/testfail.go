// Package testfail lets a test show that a test helper fails.
package testfail

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

// Of returns what test reports through Errorf and Fatalf, or "" if it passes.
func Of(t testing.TB, test func(testing.TB)) string {
	r := &recorder{TB: t}
	done := make(chan struct{})
	go func() {
		defer close(done)
		test(r)
	}()
	<-done
	t.Log(r.text.String())
	return r.text.String()
}

type recorder struct {
	testing.TB
	text strings.Builder
}

func (r *recorder) Errorf(format string, args ...any) { fmt.Fprintf(&r.text, format+"\n", args...) }

func (r *recorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}
