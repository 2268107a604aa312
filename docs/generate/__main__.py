from docs.generate import ROOT, contents

for file, content in contents().items():
    if not file.exists() or file.read_text(encoding="utf-8") != content:
        file.write_text(content, encoding="utf-8")
        print(f"wrote {file.relative_to(ROOT)}")
