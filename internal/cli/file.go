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
	tree, err := parse(text)
	if err != nil {
		return nil, err
	}
	if err := refuseRepeats("", tree, map[string]bool{}); err != nil {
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
var parsers = map[string]func([]byte) (map[string]any, error){".yaml": parseYAML, ".yml": parseYAML, ".toml": parseTOML, ".json": parseJSON}

func parseYAML(text []byte) (map[string]any, error) {
	var documents []map[string]any
	err := yaml.Load(text, &documents, yaml.WithAllDocuments())
	if bad, ok := errors.AsType[*yaml.LoadError](err); ok {
		return nil, fmt.Errorf("line %d: %s", bad.Mark.Line, bad.Message)
	}
	documents = slices.DeleteFunc(documents, func(document map[string]any) bool { return len(document) == 0 })
	if err != nil || len(documents) == 0 {
		return nil, err
	} else if len(documents) > 1 {
		return nil, errors.New(`it has several YAML documents; remove the "---" between them`)
	}
	return documents[0], nil
}

func parseTOML(text []byte) (tree map[string]any, err error) {
	err = toml.Unmarshal(text, &tree)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		return nil, fmt.Errorf("line %d: %w", line, syntax)
	}
	return tree, err
}

func parseJSON(text []byte) (tree map[string]any, err error) {
	err = json.Unmarshal(text, &tree)
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(text[:syntax.ByteOffset], []byte("\n")), syntax)
	}
	return tree, err
}

func canonical(key string) string { return strings.ReplaceAll(strings.ToLower(key), "_", "-") }

// refuseRepeats finds a key that is spelled in two ways, of which either might win.
func refuseRepeats(prefix string, value any, seen map[string]bool) error {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			if err := refuseRepeats(fmt.Sprint(prefix, i, "."), item, seen); err != nil {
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
			if err := refuseRepeats(key+".", value[written], seen); err != nil {
				return err
			}
		}
	}
	return nil
}
