"""`python -m shapewise`"""

from shapewise.cli.main import main

raise SystemExit(main())
