package holes_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/holes"
)

func TestParseSnapshot(t *testing.T) {
	snapshot, err := holes.ParseSnapshot("10:20:10,14")
	require.NoError(t, err)
	require.Equal(t, holes.Snapshot{Max: 20, Running: []uint64{10, 14}}, snapshot)
	_, err = holes.ParseSnapshot("10:")
	require.ErrorContains(t, err, "lacks its bounds")
}

func FuzzParseSnapshot(f *testing.F) {
	for _, seed := range []string{"10:20:10,14", "7:7:", "", "1:-2:"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		snapshot, err := holes.ParseSnapshot(text)
		if err != nil {
			return
		}
		running := strings.ReplaceAll(strings.Trim(fmt.Sprint(snapshot.Running), "[]"), " ", ",")
		again, err := holes.ParseSnapshot(fmt.Sprintf("1:%d:%s", snapshot.Max, running))
		require.NoError(t, err)
		require.Equal(t, snapshot, again)
	})
}
