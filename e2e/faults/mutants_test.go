//go:build unix

package faults

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/e2e/faults/check"
)

// A mutant is a program with one safeguard cut out of its source.
type mutant struct {
	name, program  string
	file, old, new string
	breaks         check.Guarantee
}

var mutants = []mutant{
	{"no-holes", "postrider", "internal/holes/holes.go", "case h.Low > h.High || oldest == Quiet.Max:", "case true:", check.Delivered},
	{"no-fence", "postrider", "relay/lease.go", "WHERE name = $1 AND epoch = $2 AND leader = $3",
		"WHERE name = $1 AND (epoch = $2 AND leader = $3 OR true)", check.Delivered},
	{"no-gate", "helpdesk", "consumer/gate.go", "gated := l.stream && !r.config.Ungated", "gated := false", check.AppliedOnce},
}

// What catches each mutant is staged, so it needs no storm. The real programs
// pass the same stages in TestFaults.
func TestTheCheckerCatchesAMissingSafeguard(t *testing.T) {
	t.Parallel()
	for _, m := range mutants {
		t.Run(m.name, func(t *testing.T) {
			t.Parallel()
			s := newSystem(t, map[string]string{m.program: m.build(t)})
			s.stage()
			verdict := s.judge()
			t.Log(verdict)
			require.Contains(t, verdict, m.breaks)
		})
	}
}

// build puts the mutant beside the real programs, and returns its name.
func (m mutant) build(t *testing.T) string {
	path, err := filepath.Abs(filepath.Join("..", "..", m.file))
	require.NoError(t, err)
	source, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, 1, strings.Count(string(source), m.old), "%s must have %q exactly once; bring the mutant up to date", m.file, m.old)

	dir := t.TempDir()
	mutated, overlay := filepath.Join(dir, "mutated.go"), filepath.Join(dir, "overlay.json")
	replacements, err := json.Marshal(map[string]any{"Replace": map[string]string{path: mutated}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(overlay, replacements, 0o600))
	require.NoError(t, os.WriteFile(mutated, []byte(strings.Replace(string(source), m.old, m.new, 1)), 0o600))
	name := m.program + "-" + m.name
	output, err := exec.Command("go", "build", "-buildvcs=false", "-overlay", overlay, "-o", e2e.Binary(t, name), "../../cmd/"+m.program).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return name
}
