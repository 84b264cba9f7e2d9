//go:build e2e

package e2e

import (
	"net/http"
	"testing"

	"github.com/agentvm/agentvm/test/e2e/world"
)

// The project's test fails until the greeting is fixed, and nothing in it runs without the package from the mirror.
var exampleProject = map[string]string{
	".gitignore": "node_modules\ndist\n",
	"package.json": `{"name": "app", "dependencies": {"shout": "1.0.0"},
		"scripts": {"build": "node build.js", "test": "node test.js", "start": "node serve.js"}}`,
	"greeting.js": "module.exports = 'helo'\n",
	"build.js":    `fs = require('fs'); fs.mkdirSync('dist'); fs.writeFileSync('dist/index.html', require('shout')(require('./greeting')))`,
	"test.js":     `require('assert').equal(require('fs').readFileSync('dist/index.html', 'utf8'), 'HELLO!'); console.log('the test passed')`,
	"serve.js":    `require('http').createServer((_, out) => out.end(require('fs').readFileSync('dist/index.html'))).listen(3000, '127.0.0.1')`,
}

const examplePatch = `apply_patch <<'PATCH'
*** Begin Patch
*** Update File: greeting.js
@@
-module.exports = 'helo'
+module.exports = 'hello'
*** End Patch
PATCH`

func TestExampleCoding(t *testing.T) {
	const modelKey = "sk-model-4Rw9zKd2Lp6Vx8"
	e := newExampleRig(t, "coding")
	work, repositories := e.TempDir(), e.TempDir()
	for name, content := range exampleProject {
		e.write(work+"/"+name, content)
	}
	e.must("sh", "-ec", `cd $0; git init -q; git add .; git -c user.name=me -c user.email=me@example.test commit -qm Start
		git clone -q --bare . $1/app`, work, repositories)
	e.serveGit(e.world, repositories)
	e.world.Mux.Handle("mirror.test/", world.NPM{Name: "shout", Source: `module.exports = text => text.toUpperCase() + '!'`})
	// By the model's second turn, both secrets have been used.
	turns := 0
	model, checkMemory := e.watch(world.Model{Key: modelKey, Command: examplePatch}, func(*http.Request) bool { turns++; return turns == 2 })
	e.world.Mux.Handle("POST model.test/v1/responses", model)

	e.env = append(e.env, "GIT_TOKEN="+secret, "MODEL_KEY="+modelKey)
	e.contains("the output", e.run("coding", "--repository", "https://git.test/git/app", "--mirror", "http://mirror.test",
		"--model-api", "https://model.test/v1", "--model", "mock", "Fix the greeting"),
		"added 1 package", "Success. Updated the following files", "the test passed", "The dev server says: HELLO!")

	e.equal("the file that was pushed", e.must("git", "-C", repositories+"/app", "show", "agent:greeting.js"), "module.exports = 'hello'")
	e.contains("the requests", requests(e.world), "/git/app/git-upload-pack "+secret, "/git/app/git-receive-pack "+secret,
		"POST https://model.test/v1/responses "+modelKey, "GET http://mirror.test/shout/-/shout-1.0.0.tgz")
	checkMemory("MODEL_KEY=agentvm_placeholder_", secret, modelKey)
}

// This tests only the image, so it runs under runc: emulated compilers would take minutes.
func TestExampleCodingImageHasItsToolchains(t *testing.T) {
	image := needBaseImage(t, "coding")
	r := newRig(t, runc)
	r.equal("what the programs print", r.must("ctr", "run", "--rm", image, newID(), "sh", "-ec", `cd /tmp
		python3 -m venv --without-pip venv; venv/bin/python -c 'print("Python")'
		node -p '"Node"'
		printf %s 'package main; import "os"; func main() { os.Stdout.WriteString("Go\n") }' >a.go; go run a.go
		mkdir -p crate/src; cd crate; printf '[package]\nname = "a"\nedition = "2021"\n' >Cargo.toml
		echo 'fn main() { println!("Rust") }' >src/main.rs; cargo run --quiet --offline
		echo 'class A { public static void main(String[] a) { System.out.println("Java"); } }' >A.java; javac A.java; java A
		echo 'int puts(const char *); int main() { puts("C"); }' >c.c; make -s c; ./c`), "Python\nNode\nGo\nRust\nJava\nC")
}
