package main

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
)

// This checks that each benchmark runs and finds its messages. It judges no
// figure. They run in a process of their own, free of any race detector, which
// would also be judging Watermill.
func TestEveryBenchmarkRuns(t *testing.T) {
	if _, err := testdb.Program("initdb"); err != nil {
		testdb.Missing(t, err.Error())
	}
	dir := t.TempDir() + string(filepath.Separator)
	output, err := exec.CommandContext(t.Context(), "go", "build", "-o", dir, ".").CombinedOutput()
	require.NoError(t, err, "%s", output)
	for _, b := range benchmarks {
		t.Run(b.name, func(t *testing.T) {
			output, err := exec.CommandContext(t.Context(), dir+"bench", "-smoke", b.name).CombinedOutput()
			if err != nil && strings.Contains(string(output), testbroker.ErrNotInstalled.Error()) {
				testdb.Missing(t, string(output))
			}
			require.NoError(t, err, "%s", output)
			require.Regexp(t, `\d(/s| ms)`, string(output))
		})
	}
}

func TestTheCheckerRefusesLossRepeatsAndDisorder(t *testing.T) {
	for _, versions := range [][]int{{1, 3}, {1, 1}, {2, 1}} {
		c := &checker{}
		for _, version := range versions {
			c.see(payload(4, version, 256))
		}
		require.ErrorContains(t, catch(func() { c.seen() }), "stream 4 went from version")
	}
}

func TestAMissedTargetIsCounted(t *testing.T) {
	l := &lab{out: &strings.Builder{}}
	l.report("met", "/s", atLeast(10), 100, 10)
	l.report("met", " ms", atMost(200), 200)
	require.Zero(t, l.missed)
	l.report("missed", "/s", atLeast(10), 99, 10)
	l.report("missed", " ms", atMost(0.25), 3, 10)
	require.Equal(t, 2, l.missed)
}
