name: faultlab audit
description: Find out what a torch.distributed job does when a rank dies, hangs or is pre-empted.

inputs:
  command:
    description: The job's command, as one line. Leave it out to audit what faultlab.yaml describes.
    default: ""
  args:
    description: Further arguments of `faultlab audit`, such as `--for 10min`, or the name of a scenario file.
    default: ""
  working-directory:
    description: The folder in which the audit starts.
    default: .
  python:
    description: The Python that has torch and the job's other packages.
    default: python
  install:
    description: Whether to install this version of faultlab into that Python, true or false.
    default: "true"
  artifact-name:
    description: The name of the artifact with the pages and reproducers. Leave it empty to upload nothing.
    default: faultlab

outputs:
  exit-code:
    description: The audit's exit code. 0 passed, 1 failed, 2 bad input, 3 incomplete, 4 faultlab broke.
    value: ${{ steps.audit.outputs.exit-code }}
  folder:
    description: The folder with the runs, pages and reproducers.
    value: ${{ steps.audit.outputs.folder }}

runs:
  using: composite
  steps:
    - name: Install faultlab
      if: inputs.install != 'false'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        AUDIT_PYTHON: ${{ inputs.python }}
      run: '"$AUDIT_PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"'

    - name: Audit
      id: audit
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        AUDIT_PYTHON: ${{ inputs.python }}
        AUDIT_COMMAND: ${{ inputs.command }}
        AUDIT_ARGS: ${{ inputs.args }}
      # The inputs are split as a shell would split them, but nothing in them is expanded or run.
      run: |
        folder=$(mktemp -d "$RUNNER_TEMP/faultlab-XXXXXX")
        echo "folder=$folder" >> "$GITHUB_OUTPUT"
        status=0
        "$AUDIT_PYTHON" - "$folder" <<'PYTHON' || status=$?
        import os, shlex, sys

        def words(name):
            try:
                return shlex.split(os.environ.pop(f"AUDIT_{name.upper()}").replace("\\\n", ""))
            except ValueError as error:
                print(f"::error::the input `{name}` cannot be split: {error}; check its quotes")
                sys.exit(2)

        args, command = words("args"), words("command")
        audit = [sys.executable, "-m", "faultlab", "audit", "--out", sys.argv[1], *args]
        os.execv(sys.executable, [*audit, "--", *command] if command else audit)
        PYTHON
        echo "exit-code=$status" >> "$GITHUB_OUTPUT"
        exit "$status"

    - name: Upload the pages and reproducers
      if: always() && inputs.artifact-name != '' && steps.audit.outputs.folder != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact-name }}
        # The job's own files, such as its checkpoints, stay behind.
        path: |
          ${{ steps.audit.outputs.folder }}/**/*.html
          ${{ steps.audit.outputs.folder }}/*/*/*.yaml
          !${{ steps.audit.outputs.folder }}/**/work/**
        if-no-files-found: ignore
