package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// Binary returns the path of "postrider" or "helpdesk". The first call builds both.
func Binary(t testing.TB, program string) string {
	t.Helper()
	dir, err := build()
	require.NoError(t, err)
	return filepath.Join(dir, program)
}

// build keeps the programs in dist/e2e, so that an unchanged one is not linked again.
var build = sync.OnceValues(func() (string, error) {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("go env: %w", err)
	}
	root := filepath.Dir(string(module))
	dir := filepath.Join(root, "dist", "e2e") + string(filepath.Separator)
	command := exec.Command("go", "build", "-buildvcs=false", "-o", dir, "./cmd/postrider", "./cmd/helpdesk")
	command.Dir = root
	if output, err := command.CombinedOutput(); err != nil {
		return "", fmt.Errorf("go build: %w\n%s", err, output)
	}
	// go test reuses a result unless a file that the test itself looked at has changed.
	return dir, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == ".git" || path == filepath.Join(root, "dist")) {
			return filepath.SkipDir
		}
		if err == nil && strings.HasSuffix(path, ".go") {
			_, err = os.Stat(path)
		}
		return err
	})
})
