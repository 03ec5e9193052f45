package holes

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A Snapshot tells which transactions had not ended when a read began: those in
// Running, and all from Max on.
type Snapshot struct {
	Max     uint64
	Running []uint64
}

// Quiet is the snapshot of a database with one writer, where a hole is dead at once.
var Quiet = Snapshot{Max: math.MaxUint64}

// runningBelow returns the transactions that could fill a hole with this stamp.
func (s Snapshot) runningBelow(stamp uint64) []uint64 {
	return slices.DeleteFunc(slices.Clone(s.Running), func(id uint64) bool { return id > stamp })
}

// ParseSnapshot reads PostgreSQL's "xmin:xmax:running,running".
func ParseSnapshot(text string) (Snapshot, error) {
	var ids []uint64
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ':' || r == ',' }) {
		id, err := strconv.ParseUint(field, 10, 64)
		if err != nil {
			return Snapshot{}, fmt.Errorf("snapshot %q: %w", text, err)
		}
		ids = append(ids, id)
	}
	if len(ids) < 2 {
		return Snapshot{}, fmt.Errorf("snapshot %q lacks its bounds", text)
	}
	return Snapshot{Max: ids[1], Running: ids[2:]}, nil
}
