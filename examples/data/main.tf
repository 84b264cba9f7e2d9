variable "bucket" {
  type = string
}

variable "endpoint" {
  type    = string
  default = null
}

# The gateway does not sign for STS or IAM, which hand out real keys. So both blocks skip the checks that call them.
terraform {
  required_providers {
    aws = { source = "agentvm.test/hashicorp/aws" } # the copy in the image
  }
  backend "s3" {
    bucket                      = var.bucket
    key                         = "example.tfstate"
    endpoints                   = { s3 = var.endpoint }
    use_path_style              = true
    skip_credentials_validation = true
    skip_requesting_account_id  = true
  }
}

provider "aws" {
  endpoints {
    s3 = var.endpoint
  }
  s3_use_path_style           = true
  skip_credentials_validation = true
  skip_requesting_account_id  = true
}

resource "aws_s3_object" "page" {
  bucket       = var.bucket
  key          = "index.html"
  content      = "<h1>Applied from a sandbox</h1>"
  content_type = "text/html"
}
