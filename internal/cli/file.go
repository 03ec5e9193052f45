package cli

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/viper"
	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// readFile returns a file's values by dotted key, in lower case and with "-" for "_".
func readFile(path string) (map[string]any, error) {
	if path == "" {
		return nil, nil
	}
	parse := parsers[strings.ToLower(filepath.Ext(path))]
	if parse == nil {
		return nil, errors.New("the name of a configuration file must end in .yaml, .yml, .toml or .json")
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the path
	}
	if text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text); err != nil {
		return nil, err
	}
	for i, line := range bytes.Split(text, []byte("\n")) {
		if !utf8.Valid(line) {
			return nil, fmt.Errorf("line %d: it is not UTF-8", i+1)
		}
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, nil
	}
	parsed, err := parse(text)
	if err != nil || parsed == nil {
		return nil, err
	}
	tree, ok := parsed.(map[string]any)
	if !ok {
		return nil, errors.New("it must hold keys with their values") // unquoted: it may be a secret's file
	}
	if err := tidy("", tree, map[string]bool{}); err != nil {
		return nil, err
	}
	v := viper.New()
	err = v.MergeConfigMap(tree)
	values := map[string]any{}
	for _, key := range v.AllKeys() {
		values[canonical(key)] = v.Get(key)
	}
	return values, err
}

// parsers stand in for viper's, which pass over a second YAML document or JSON key in silence.
var parsers = map[string]func([]byte) (any, error){".yaml": parseYAML, ".yml": parseYAML, ".toml": parseTOML, ".json": parseJSON}

func parseYAML(text []byte) (any, error) {
	var documents []any
	err := yaml.Load(text, &documents, yaml.WithAllDocuments())
	if bad, ok := errors.AsType[*yaml.LoadError](err); ok {
		return nil, fmt.Errorf("line %d: %s", bad.Mark.Line, bad.Message)
	}
	documents = slices.DeleteFunc(documents, func(document any) bool { return document == nil })
	if err != nil || len(documents) == 0 {
		return nil, err
	} else if len(documents) > 1 {
		return nil, errors.New(`it has several YAML documents; remove the "---" between them`)
	}
	return documents[0], nil
}

func parseTOML(text []byte) (tree any, err error) {
	err = toml.Unmarshal(text, &tree)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		return nil, fmt.Errorf("line %d: %w", line, syntax)
	}
	return tree, err
}

func parseJSON(text []byte) (tree any, err error) {
	err = json.Unmarshal(text, &tree)
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(text[:syntax.ByteOffset], []byte("\n")), syntax)
	}
	return tree, err
}

func canonical(key string) string { return strings.ReplaceAll(strings.ToLower(key), "_", "-") }

// tidy refuses a key that is spelled in two ways, of which either might win, and a null
// in a list, which would become "". It makes an empty table null, as viper would drop its key.
func tidy(prefix string, value any, seen map[string]bool) error {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			if item == nil {
				return fmt.Errorf("the list %q has an empty entry", strings.TrimSuffix(prefix, "."))
			}
			if err := tidy(fmt.Sprint(prefix, i, "."), item, seen); err != nil {
				return err
			}
		}
	case map[string]any:
		for _, written := range slices.Sorted(maps.Keys(value)) {
			key := prefix + canonical(written)
			if seen[key] {
				return fmt.Errorf("the key %q is given twice", key)
			}
			seen[key] = true
			if table, ok := value[written].(map[string]any); ok && len(table) == 0 {
				value[written] = nil
			}
			if err := tidy(key+".", value[written], seen); err != nil {
				return err
			}
		}
	}
	return nil
}
