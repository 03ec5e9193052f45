// Package docs_test keeps the manual true to the code.
package docs_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	fenced      = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	inlineCode  = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading     = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
	indentation = regexp.MustCompile(`(?m)^[ \t]+`)
)

func read(t *testing.T, path string) string {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return strings.ReplaceAll(string(content), "\r\n", "\n")
}

func pages(t *testing.T) []string {
	paths, err := filepath.Glob("*.md")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	return append(paths, "../README.md")
}

func TestEveryGoBlockIsInACompiledFile(t *testing.T) {
	var sources []string
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || path == "..":
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || strings.ContainsAny(entry.Name()[:1], "._")):
			return fs.SkipDir
		case filepath.Ext(path) == ".go":
			sources = append(sources, "\n"+indentation.ReplaceAllString(read(t, path), ""))
		}
		return nil
	}))
	checked := 0
	for _, page := range pages(t) {
		for _, block := range fenced.FindAllStringSubmatch(read(t, page), -1) {
			if block[1] != "go" {
				continue
			}
			checked++
			code := "\n" + indentation.ReplaceAllString(block[2], "")
			if !slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, code) }) {
				t.Errorf("%s: no Go file has these lines; copy them from an Example or a test:\n%s", page, block[2])
			}
		}
	}
	require.NotZero(t, checked)
}

func TestEveryRelativeLinkResolves(t *testing.T) {
	for _, page := range pages(t) {
		prose := inlineCode.ReplaceAllString(fenced.ReplaceAllString(read(t, page), ""), "")
		for _, match := range link.FindAllStringSubmatch(prose, -1) {
			target, anchor, _ := strings.Cut(match[1], "#")
			if strings.Contains(target, ":") {
				continue
			}
			path := page
			if target != "" {
				path = filepath.Join(filepath.Dir(page), target)
			}
			_, err := os.Stat(path)
			if assert.NoError(t, err, "%s links to %s", page, match[1]) && anchor != "" {
				assert.Contains(t, anchors(read(t, path)), anchor, "%s links to %s", page, match[1])
			}
		}
	}
}

// anchors returns the names that GitHub gives to a page's headings.
func anchors(page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(fenced.ReplaceAllString(page, ""), -1) {
		names = append(names, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}
