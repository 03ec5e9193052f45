package contracttest

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// UpdateVariable makes tests rewrite their contract files when it is set to 1.
// In CI it fails them instead.
const UpdateVariable = "POSTRIDER_UPDATE_CONTRACTS"

var ciVariables = []string{"CI", "JENKINS_URL", "TF_BUILD", "TEAMCITY_VERSION", "CODEBUILD_BUILD_ID"}

func isSet(variable string) bool {
	return !slices.Contains([]string{"", "0", "false"}, strings.ToLower(os.Getenv(variable)))
}

// readFile refuses unknown names, since a misspelt rule would check nothing.
func readFile(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data); err == nil {
		err = json.Unmarshal(data, into, json.RejectUnknownMembers(true))
	}
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("%s, line %d: %w", path, 1+bytes.Count(data[:syntax.ByteOffset], []byte("\n")), err)
	} else if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// record keeps a file up to date. update is given what the file holds, which is
// the zero F if there is none, and lists the changes that it makes to that.
func record[F any](t testing.TB, path string, update func(file *F) (changes []string)) {
	t.Helper()
	updating := isSet(UpdateVariable)
	if i := slices.IndexFunc(ciVariables, isSet); updating && i >= 0 {
		t.Fatalf("contracttest: %s and %s are both set, and contract files are never rewritten in CI", UpdateVariable, ciVariables[i])
	}
	var file F
	err := readFile(path, &file)
	missing := errors.Is(err, fs.ErrNotExist)
	if err != nil && !missing {
		t.Fatalf("contracttest: %v", err)
	}
	switch changes := update(&file); {
	case len(changes) == 0:
	case updating:
		if err := writeFile(path, file); err != nil {
			t.Fatalf("contracttest: %v", err)
		}
		t.Logf("contracttest: rewrote %s:%s", path, bullets(changes))
	case missing:
		t.Errorf("contracttest: %s does not exist. To create it, run this test with %s=1.", path, UpdateVariable)
	default:
		t.Errorf("contracttest: the contract in %s has changed:%s\nIf that is intended, run this test with %s=1 and review the file.",
			path, bullets(changes), UpdateVariable)
	}
}

// writeFile renames, so that a test in another package never reads half a file.
func writeFile(path string, file any) error {
	data, err := json.Marshal(file, json.Deterministic(true), jsontext.WithIndent("  "))
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", append(data, '\n'), 0o666); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func bullets(lines []string) string { return "\n  - " + strings.Join(lines, "\n  - ") }
